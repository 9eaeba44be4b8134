#!/bin/bash
sort data.txt > out.txt
