FROM python:3.15-slim
COPY . /source
RUN pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt '/source[otel]' && useradd --create-home fabula
USER fabula
WORKDIR /home/fabula
ENTRYPOINT ["fabula"]
