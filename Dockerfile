# `models` has all that a server needs to read a model's config, and a worker to measure. The driver comes from the host.
# `--build-arg EXTRA=gpu` leaves out PyTorch and transformers, and `--build-arg EXTRA=` the GPU's libraries too.
FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY . .
ARG EXTRA=models
ENV UV_PROJECT_ENVIRONMENT=/opt/gemmsmith
RUN uv sync --locked --no-dev --no-editable --no-cache --compile-bytecode ${EXTRA:+--extra $EXTRA}

FROM python:3.11-slim
# The base image has no bytecode for the standard library either, and the user below could not write any.
RUN python -m compileall -q -x '/tests?/' /usr/local/lib/python3.11
RUN useradd --create-home --uid 10001 gemmsmith
COPY --from=build /opt/gemmsmith /opt/gemmsmith
ENV PATH=/opt/gemmsmith/bin:$PATH
USER 10001
WORKDIR /home/gemmsmith
EXPOSE 8000
ENTRYPOINT ["gemmsmith"]
CMD ["--help"]
