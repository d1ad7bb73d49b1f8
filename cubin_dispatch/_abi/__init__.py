"""The argument structs of the kernel families, and the checks that tie them to cubins."""
