FROM python:3.15-slim

# What your own tools import, as pip takes it: "stripe boto3".
ARG TOOL_PACKAGES=""

WORKDIR /usr/src/errands
COPY . .
RUN pip install --no-cache-dir -c constraints.txt . $TOOL_PACKAGES \
    && useradd --uid 10001 --create-home errands

ENV PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/errands
CMD ["errands", "--help"]
