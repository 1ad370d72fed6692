# podman build -t registry.example.org/gputally:0.1.0 .
FROM python:3.11-slim AS build
COPY pyproject.toml README.md LICENSE /tmp/gputally/
COPY src /tmp/gputally/src
COPY deploy /tmp/gputally/deploy
RUN python -m venv /opt/gputally \
 && /opt/gputally/bin/pip install --no-cache-dir "/tmp/gputally[server,postgres,plan]"

FROM python:3.11-slim
# ldapsearch finds people's addresses.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ldap-utils \
 && rm -rf /var/lib/apt/lists/*
RUN install -d -o 65532 -g 0 -m 770 /var/lib/gputally
COPY --from=build /opt/gputally /opt/gputally
ENV PATH=/opt/gputally/bin:/usr/local/bin:/usr/bin:/bin
ENV HOME=/var/lib/gputally
USER 65532:65532
EXPOSE 8765
ENTRYPOINT ["gputally"]
CMD ["serve", "--collect", "--host", "0.0.0.0"]
