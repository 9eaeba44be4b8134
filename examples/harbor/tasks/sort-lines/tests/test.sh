#!/bin/bash
if [ "$(xargs < /app/out.txt)" = "apple pear plum" ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
