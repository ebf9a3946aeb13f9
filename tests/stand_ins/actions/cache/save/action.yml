name: save
description: A stand-in for actions/cache/save.
inputs:
  path: {description: path}
  key: {description: key}
runs:
  using: composite
  steps:
    - id: own
      shell: bash
      env:
        INPUT_PATH: ${{ inputs.path }}
        INPUT_KEY: ${{ inputs.key }}
      run: |
        version=$(echo "$INPUT_PATH" | cksum | cut -d' ' -f1)
        [ ! -d "$INPUT_PATH" ] || cp -RT "$INPUT_PATH" "$STORE/$version+${INPUT_KEY//\//+}"
