"""A stock `BertForMaskedLM`: building it, faster forward passes, and loading it on torch or onnxruntime."""
