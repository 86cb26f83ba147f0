"""The keys that cannot change a vector, as verbose patterns, from sentence-transformers 6.3 and transformers 5.27."""

MODULE = "idx | kwargs"  # modules.json; kwargs only names what a caller may pass
GENERAL = "__version__ | requirements | similarity_fn_name"  # config_sentence_transformers.json
WRAPPER = "unpad_inputs | backend"  # sentence_bert_config.json
POOLING = "(word_)?embedding_dimension"

# Arguments to transformers' loaders: where files come from, and choices that change only speed or rounding.
LOADING = """
    subfolder | token | cache_dir | revision | local_files_only | trust_remote_code | use_safetensors | use_fast
    | (torch_)?dtype | _?attn_implementation.* | device_map | low_cpu_mem_usage | add_pooling_layer
"""

# config.json: training, heads that are never run, what else a pass returns, and sizes that the tensors give.
CONFIG = """
    .*dropout.* | layerdrop | initializer_range | gradient_checkpointing | chunk_size_feed_forward
    | pooler_.* | summary_.* | classifier_.* | tie_.* | output_.* | return_dict | use_cache | sbert_ce_.*
    | .*_token_ids? | type_vocab_size | embedding_size | sinusoidal_pos_embds | intermediate_size | hidden_act
"""

# tokenizer_config.json: padding, which is never done; decoding; offsets; and what only the slow tokenizers heeded.
TOKENIZER = """
    padding(_side)? | pad_to_multiple_of | pad_token_type_id | model_input_names
    | max_length | stride | truncation(_strategy)? | clean_up_tokenization_spaces | errors | trim_offsets
    | do_basic_tokenize | never_split | sp_model_kwargs | keep_accents
"""

# config.json and tokenizer_config.json also hold free notes, which transformers keeps and never acts on. A key there
# is taken for a note unless its name has a word for a part of the computation.
COMPUTING = """
    (^|_)( rope | rotary | alibi | window | causal | attention | attn | positions? | norm | layernorm | bias | act
    | activation | scale | scaling | experts? | moe | quant[a-z]* | lower | accents | normaliz[a-z]* | prefix
    | truncat[a-z]* | split )(_|$)
"""
