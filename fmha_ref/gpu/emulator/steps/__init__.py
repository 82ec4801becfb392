"""The compiled steps of which every instruction is made. Each compiles alone, on first use."""
