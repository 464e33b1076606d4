"""The Gated DeltaNet kernels: one for decode tokens, and four for the chunks of prompts."""
