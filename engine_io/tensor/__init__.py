"""Views of memory, alone and by name, and their exchange with other libraries."""
