name: upload-artifact
description: A stand-in for the action of this name.
inputs:
  name: {description: name}
  path: {description: path}
runs:
  using: composite
  steps:
    - id: own
      shell: bash
      env:
        INPUT_NAME: ${{ inputs.name }}
        INPUT_PATH: ${{ inputs.path }}
      run: |
        # As on GitHub, a name cannot be uploaded twice.
        mkdir "$STORE/$INPUT_NAME"
        [ ! -d "$INPUT_PATH" ] || cp -R "$INPUT_PATH/." "$STORE/$INPUT_NAME"
