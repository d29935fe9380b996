"""What a `LanguageModel` is built from, beside the parts that it shares with the walks."""
