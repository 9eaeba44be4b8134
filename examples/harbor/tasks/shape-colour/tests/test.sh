#!/bin/bash
if [ "$(cat /app/out.txt)" = blue ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
