// Renders a chat with a tool and an image, and prints its token IDs and image spans as JSON.
//
//	go run . 127.0.0.1:50051 photo.jpg
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/health" // Without it, healthCheckConfig does nothing.
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "tokenside/v1"
)

// A reply that carries images or tensors can pass gRPC's default limit of 4 MiB.
const maxReplyBytes = 256 << 20

// For the replicas behind dns:///NAME:PORT: use each in turn, but none that is starting or stopping.
const healthyReplicas = `{
	"loadBalancingConfig": [{"round_robin": {}}],
	"healthCheckConfig": {"serviceName": ""}
}`

func chat(image []byte) *pb.Chat {
	return &pb.Chat{
		Messages: []*pb.Message{{
			Role: "user",
			Parts: []*pb.ContentPart{
				{Part: &pb.ContentPart_Media{Media: &pb.Media{Source: &pb.Media_Data{Data: image}}}},
				{Part: &pb.ContentPart_Text{Text: "What will the weather be here tomorrow?"}},
			},
		}},
		Tools: []*pb.Tool{{
			Name:        "forecast",
			Description: proto.String("The weather in a city"),
			// Keep a schema as text: marshalling a map sorts its keys, which changes the tokens.
			ParametersJson: `{"type": "object", "properties": {"city": {"type": "string"}}}`,
		}},
	}
}

func run(address, imagePath string) error {
	image, err := os.ReadFile(imagePath)
	if err != nil {
		return err
	}
	// With grpc-go 1.63 or later, prefer grpc.NewClient and insecure.NewCredentials.
	connection, err := grpc.Dial(address, grpc.WithInsecure(),
		grpc.WithDefaultServiceConfig(healthyReplicas),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)))
	if err != nil {
		return err
	}
	defer connection.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	reply, err := pb.NewRenderServiceClient(connection).RenderChat(ctx, &pb.RenderChatRequest{
		Request: &pb.RenderChatRequest_Chat{Chat: chat(image)},
		// Generation needs the image itself. A router leaves this out, and gets hashes and spans.
		Options: &pb.RenderOptions{MediaPayload: pb.MediaPayload_MEDIA_PAYLOAD_SOURCE},
	})
	if err != nil {
		return explain(status.Convert(err))
	}

	images := []map[string]any{}
	for _, feature := range reply.Prompt.Features {
		images = append(images, map[string]any{
			"hash":   feature.Hash,
			"offset": feature.Offset,
			"length": feature.Length,
			"bytes":  len(feature.Source),
		})
	}
	return json.NewEncoder(os.Stdout).Encode(
		map[string]any{"token_ids": reply.Prompt.TokenIds, "images": images})
}

// explain adds Tokenside's reason, which a failure of the connection itself does not have.
func explain(failure *status.Status) error {
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return fmt.Errorf("%s (%s): %s", failure.Code(), info.Reason, failure.Message())
		}
	}
	return fmt.Errorf("%s: %s", failure.Code(), failure.Message())
}

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: go run . ADDRESS IMAGE")
		os.Exit(2)
	}
	if err := run(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
