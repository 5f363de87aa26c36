"""TensorRT-LLM engine checkpoints: a config.json and one file for each rank."""
