"""The keys that cannot change a vector, as verbose patterns, from sentence-transformers 6.3 and transformers 5.27."""

MODULE = "idx | kwargs"  # modules.json; kwargs only names what a caller may pass
GENERAL = "__version__ | requirements | similarity_fn_name"  # config_sentence_transformers.json
WRAPPER = "unpad_inputs | backend"  # sentence_bert_config.json
POOLING = "(word_)?embedding_dimension"

# tokenizer_config.json: padding, which is never done; decoding; offsets; and what only the slow tokenizers heeded.
TOKENIZER = """
    padding(_side)? | pad_to_multiple_of | pad_token_type_id | model_input_names
    | max_length | stride | truncation(_strategy)? | clean_up_tokenization_spaces | errors | trim_offsets
    | do_basic_tokenize | never_split | sp_model_kwargs | keep_accents
"""
