"""`verify`: fused ops against the code that they replaced, and a language model's logits against unfused ones."""
