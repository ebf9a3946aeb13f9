name: upload-artifact
description: A stand-in for the action of this name.
inputs:
  name: {description: name}
  path: {description: path}
  retention-days: {description: retention-days}
  include-hidden-files: {description: include-hidden-files}
runs:
  using: composite
  steps:
    - id: own
      shell: bash
      env:
        INPUT_NAME: ${{ inputs.name }}
        INPUT_PATH: ${{ inputs.path }}
        HIDDEN: ${{ inputs.include-hidden-files }}
      run: |
        # As on GitHub, a name cannot be uploaded twice.
        mkdir "$STORE/$INPUT_NAME"
        [ ! -d "$INPUT_PATH" ] || cp -R "$INPUT_PATH/." "$STORE/$INPUT_NAME"
        # It refuses these characters, and by default leaves hidden files out.
        cd "$STORE/$INPUT_NAME"
        [ -z "$(find . -name '*[":<>|*?]*')" ]
        [ "$HIDDEN" = true ] || find . -mindepth 1 -name '.*' -prune -exec rm -r {} +
