# docker build --tag fleetlens:0.1.0 .                                   needs a ClickHouse server
# docker build --tag fleetlens:0.1.0-embedded --build-arg EMBEDDED=1 .   includes the embedded ClickHouse

FROM python:3.14-slim AS build
ARG EMBEDDED=0
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY . .
# The final image copies only /opt/fleetlens, so packages uninstalled here take no space. Only chdb needs pandas.
RUN python -m venv /opt/fleetlens \
    && /opt/fleetlens/bin/pip install --constraint constraints.txt . \
    && if [ "$EMBEDDED" != 1 ]; then /opt/fleetlens/bin/pip uninstall --yes chdb chdb-core pandas; fi

FROM python:3.14-slim
COPY --from=build /opt/fleetlens /opt/fleetlens
RUN useradd --uid 10001 --user-group --home-dir /var/lib/fleetlens fleetlens \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/fleetlens
ENV PATH=/opt/fleetlens/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /var/lib/fleetlens
EXPOSE 8420 4317 4318
ENTRYPOINT ["fleetlens"]
CMD ["serve", "--host", "0.0.0.0"]
