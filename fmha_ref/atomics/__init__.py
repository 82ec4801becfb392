"""Memory as a GPU sees it: allocations, buffer and raw-pointer views, atomic adds, and the access report."""
