from dashboards.generator.files import JSON_DIR, rendered

for name, text in rendered().items():
    (JSON_DIR / name).write_text(text)
