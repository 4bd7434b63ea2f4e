"""Write the generated pages of docs/reference/."""

from scripts.reference.pages import FOLDER, generate

for name, text in generate().items():
    (FOLDER / name).write_text(text)
