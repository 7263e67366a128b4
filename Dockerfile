# `--build-arg EXTRA=gpu` adds what a worker needs to measure. The driver comes from the host.
FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY . .
ARG EXTRA
RUN UV_PROJECT_ENVIRONMENT=/opt/gemmsmith uv sync --locked --no-dev --no-editable --no-cache ${EXTRA:+--extra $EXTRA}

FROM python:3.11-slim
RUN useradd --create-home --uid 10001 gemmsmith
COPY --from=build /opt/gemmsmith /opt/gemmsmith
ENV PATH=/opt/gemmsmith/bin:$PATH
USER 10001
WORKDIR /home/gemmsmith
EXPOSE 8000
ENTRYPOINT ["gemmsmith"]
CMD ["--help"]
