"""What every layer uses: errors, frozen objects, digests, paths, and the hiding of secrets."""
