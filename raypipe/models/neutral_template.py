"""The chat template for a model behind an endpoint, whose own template is unknown.

It hides and rewrites nothing, so a prompt can be read back as the messages and tools that it was made from.
"""

TOKENS = START, END = "<|message_start|>", "<|message_end|>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
# A message is its role, a line break and its text. The tools' schemas are one more, with the role `tools`.
TEMPLATE = """
{%- if tools -%}
    {%- set functions = tools | map(attribute="function") | list -%}
    {{- "<|message_start|>tools\\n" ~ functions | tojson(separators=(",", ":")) ~ "<|message_end|>" -}}
{%- endif -%}
{%- for message in messages -%}
    {{- "<|message_start|>" ~ message.role ~ "\\n" ~ (message.content or "") -}}
    {%- for call in message.tool_calls or [] -%}
        {%- set function = {"name": call.function.name, "arguments": call.function.arguments} -%}
        {{- "<tool_call>" ~ function | tojson(separators=(",", ":")) ~ "</tool_call>" -}}
    {%- endfor -%}
    {{- "<|message_end|>" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "<|message_start|>assistant\\n" -}}
{%- endif -%}
"""
