"""Life issues and their domains: types, loaders, check expressions and seeded sampling."""
