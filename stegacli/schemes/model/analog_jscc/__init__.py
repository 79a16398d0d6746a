"""Hidden images as analog joint source-channel codes (JSCC) in the detail layer of a model."""
