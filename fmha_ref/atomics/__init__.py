"""Memory as a GPU sees it: named buffers, views of them, atomic adds, and findings about stray accesses."""
