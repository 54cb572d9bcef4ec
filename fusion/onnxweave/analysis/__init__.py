"""What holds for a graph on every input: types, sizes and dependences. It decides nothing."""
