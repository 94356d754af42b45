"""Pure values: element types, locations, layouts, specs and byte-size math."""
