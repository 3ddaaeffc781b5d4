extends: [llama-3.2-3b-single-hop, _grpo]
