"""One module per section of the report. Each builds the same items for every grid cell."""
