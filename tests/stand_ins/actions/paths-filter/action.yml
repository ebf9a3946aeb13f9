name: paths-filter
description: A stand-in for the action of this name.
inputs:
  filters: {description: filters}
  base: {description: a commit}
  ref: {description: a commit}
outputs:
  suite-gpu:
    description: Whether the filter of that name matches.
    value: ${{ steps.own.outputs.matched }}
runs:
  using: composite
  steps:
    - id: own
      shell: bash
      env:
        INPUT_FILTERS: ${{ inputs.filters }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_REF: ${{ inputs.ref }}
      run: |
        # It knows one filter, and only globs that a shell pattern matches in the same way.
        matched=false
        [ -z "$INPUT_BASE" ] || CHANGED=$(git diff --name-only "$INPUT_BASE" "$INPUT_REF")
        while read -r dash glob; do
          for file in $CHANGED; do
            case $file in $glob) [ "$dash" != - ] || matched=true ;; esac
          done
        done <<<"$INPUT_FILTERS"
        echo "matched=$matched" >>"$GITHUB_OUTPUT"
