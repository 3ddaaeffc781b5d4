# Its control: the same prompt, warm start and steps, with no boundary reward.
extends: bapo-world
boundary: null
