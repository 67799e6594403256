"""How settings are declared, checked, read from YAML and layered."""
