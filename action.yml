name: quantledger verify
description: Fail unless a quantledger receipt is sound, passed its gates, and is about these files.
inputs:
  receipt:
    description: The receipt to check.
    required: true
  key:
    description: A public key. With one, an unsigned or otherwise-signed receipt fails.
    default: ""
  artifacts:
    description: A folder, or hf://owner/repo@revision, that holds the release files.
    default: ""
  plan:
    description: The plan whose gates and stages the receipt must have.
    default: ""
  junit:
    description: Where to write the checks as JUnit XML.
    default: ""
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    # Inputs reach the script as variables, so that none of them can become shell code.
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        RECEIPT: ${{ inputs.receipt }}
        KEY: ${{ inputs.key }}
        ARTIFACTS: ${{ inputs.artifacts }}
        PLAN: ${{ inputs.plan }}
        JUNIT: ${{ inputs.junit }}
      run: |
        venv="$RUNNER_TEMP/quantledger"
        if [ ! -x "$venv/bin/quantledger" ]; then
          "$PYTHON" -m venv "$venv"
          "$venv/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
        fi
        "$venv/bin/quantledger" verify ${KEY:+"--key=$KEY"} ${ARTIFACTS:+"--artifacts=$ARTIFACTS"} \
          ${PLAN:+"--plan=$PLAN"} ${JUNIT:+"--junit=$JUNIT"} -- "$RECEIPT"
