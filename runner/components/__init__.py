"""Finding plugins and their components, and turning signatures into typed flags."""
