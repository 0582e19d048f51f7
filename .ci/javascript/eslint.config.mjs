import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".venv/", ".tox/", "**/build/"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.browser }, rules: { "max-len": ["error", 120], "prefer-const": "error" } },
];
