"""The decoding loop: plan a tree, check it in one pass, and keep what plain decoding would have chosen."""
