"""A config class -> the JSON Schema that gives completion in editors."""

from typing import Any

from engine.config.sections import Config


def json_schema(config_type: type[Config]) -> dict[str, Any]:
    schema = config_type.model_json_schema()
    for section in [schema, *schema["$defs"].values()]:
        section.pop("required", None)  # a base may supply any key
    base = {"type": "string", "description": "A YAML file to start from, relative to this one."}
    schema["properties"] = {"base": base, **schema["properties"]}
    schema["patternProperties"] = {"^x-": {"description": "Ignored: a place for anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
