"""Opens each source from the settings: live, or over saved replies."""
