"""Reading and editing functional ATen graphs."""
