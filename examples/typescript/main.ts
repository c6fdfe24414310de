// Renders a chat with a tool and an image, and prints its token IDs and image spans as JSON.
//
//   node dist/main.js 127.0.0.1:50051 photo.jpg
import { readFileSync } from "node:fs";

import { credentials, Metadata, status } from "@grpc/grpc-js";

import {
  MediaPayload,
  RenderChatRequest,
  RenderServiceClient,
} from "./generated/tokenside/v1/render.js";

const [address, imagePath] = process.argv.slice(2);
if (!address || !imagePath) {
  console.error("usage: node dist/main.js ADDRESS IMAGE");
  process.exit(2);
}

const request = RenderChatRequest.create({
  chat: {
    messages: [
      {
        role: "user",
        parts: [
          { media: { data: readFileSync(imagePath) } },
          { text: "What will the weather be here tomorrow?" },
        ],
      },
    ],
    tools: [
      {
        name: "forecast",
        description: "The weather in a city",
        // Keep a schema as text: parsing it turns 3.0 into 3, which changes the tokens.
        parametersJson: '{"type": "object", "properties": {"city": {"type": "string"}}}',
      },
    ],
  },
  // Generation needs the image itself. A router leaves this out, and gets hashes and spans.
  options: { mediaPayload: MediaPayload.MEDIA_PAYLOAD_SOURCE },
});

// For the replicas behind dns:///NAME:PORT: use each in turn, but none that is starting or stopping.
const healthyReplicas = {
  loadBalancingConfig: [{ round_robin: {} }],
  healthCheckConfig: { serviceName: "" },
  // @grpc/grpc-js 1.14 ignores healthCheckConfig, so also ask the next replica if one is not ready.
  methodConfig: [
    {
      name: [{ service: "tokenside.v1.RenderService" }],
      retryPolicy: {
        maxAttempts: 4,
        initialBackoff: "0.01s",
        maxBackoff: "0.1s",
        backoffMultiplier: 2,
        retryableStatusCodes: ["UNAVAILABLE"],
      },
    },
  ],
};

const client = new RenderServiceClient(address, credentials.createInsecure(), {
  // A reply that carries images or tensors can pass gRPC's default limit of 4 MiB.
  "grpc.max_receive_message_length": 256 << 20,
  "grpc.service_config": JSON.stringify(healthyReplicas),
  "grpc.per_rpc_retry_buffer_size": 16 << 20, // A larger request is not sent again.
});

client.renderChat(request, new Metadata(), { deadline: Date.now() + 10_000 }, (error, reply) => {
  client.close();
  if (error) {
    console.error(`${status[error.code]}: ${error.details}`);
    process.exitCode = 1;
    return;
  }
  const { tokenIds, features } = reply.prompt!;
  const images = features.map(({ hash, offset, length, source }) => ({
    hash,
    offset,
    length,
    bytes: source.length,
  }));
  console.log(JSON.stringify({ token_ids: tokenIds, images }));
});
