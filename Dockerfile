# The job service. See docs/guides/deployment.md.

FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
WORKDIR /src
COPY pyproject.toml constraints.txt CMakeLists.txt README.md LICENSE ./
COPY fusion fusion
COPY service service
# A GPU worker takes "[gpu]", for cuBLAS, cuDNN and the rest, or "[gpu-cu12]" on a CUDA 12 driver.
ARG EXTRAS=""
RUN [ "$EXTRAS" != "[gpu-cu12]" ] || sed -i /^onnxruntime-gpu=/d constraints.txt
RUN python3 -m venv /opt/onnxweave \
    && /opt/onnxweave/bin/pip install --quiet --no-cache-dir --constraint constraints.txt ".$EXTRAS"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home onnxweave && install -d -o onnxweave -g onnxweave /data
COPY --from=build /opt/onnxweave /opt/onnxweave
ENV PATH=/opt/onnxweave/bin:$PATH \
    ONNXWEAVE_HOST=0.0.0.0 \
    ONNXWEAVE_PORT=8000 \
    ONNXWEAVE_DATA_DIR=/data \
    ONNXWEAVE_CACHE_DIR=/data/cache \
    CUDA_CACHE_PATH=/data/cache/driver
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=60s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', os.environ['ONNXWEAVE_PORT']); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["onnxweave-service"]
CMD ["serve"]
