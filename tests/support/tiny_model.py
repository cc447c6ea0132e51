"""A language model with random weights, small enough for any test."""


def save_tiny_model(output_directory, context_tokens):
    """Save the model and its tokenizer to `output_directory`, and return the model name."""
    import tokenizers
    import torch
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<eos>"], initial_alphabet=byte_level.alphabet())
    backend.train_from_iterator(["the story goes on and on Yes No"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<eos>{% endfor %}"
    tokenizer.save_pretrained(output_directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=context_tokens, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(output_directory)
    return f"local/{output_directory}"
