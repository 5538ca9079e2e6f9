"""The bundled demo model, and how it is trained and scored."""
