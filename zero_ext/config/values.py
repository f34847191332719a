from zero_ext.config.sizes import parse_bytes as parse_bytes
