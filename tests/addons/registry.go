package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"runtime"
	"strings"
)

const manifestType = "application/vnd.oci.image.manifest.v1+json"

func digest(blob []byte) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(blob))
}

func descriptor(mediaType string, blob []byte) map[string]any {
	return map[string]any{"mediaType": mediaType, "digest": digest(blob), "size": len(blob)}
}

// image gives the manifest and the config of an image whose ID is its own.
func image(name string, layer []byte) (manifest, config []byte) {
	config = must(json.Marshal(map[string]any{
		"architecture": runtime.GOARCH,
		"os":           "linux",
		"config":       map[string]any{"Env": []string{"PATH=/bin", "IMAGE=" + name}},
		"rootfs":       map[string]any{"type": "layers", "diff_ids": []string{digest(layer)}},
	}))
	manifest = must(json.Marshal(map[string]any{
		"schemaVersion": 2,
		"mediaType":     manifestType,
		"config":        descriptor("application/vnd.oci.image.config.v1+json", config),
		"layers":        []any{descriptor("application/vnd.oci.image.layer.v1.tar", layer)},
	}))
	return manifest, config
}

// runRegistry serves an image of one layer under any name. Names that begin with "private" need the password "secret".
func runRegistry(address, layerPath string) {
	layer := must(os.ReadFile(layerPath))
	http.HandleFunc("/v2/{name}/{kind}/{reference}", func(reply http.ResponseWriter, request *http.Request) {
		name := request.PathValue("name")
		if _, password, _ := request.BasicAuth(); strings.HasPrefix(name, "private") && password != "secret" {
			reply.Header().Set("WWW-Authenticate", `Basic realm="lab"`)
			reply.WriteHeader(http.StatusUnauthorized)
			return
		}
		body, config := image(name, layer)
		switch request.PathValue("reference") {
		case digest(layer):
			body = layer
		case digest(config):
			body = config
		default:
			reply.Header().Set("Content-Type", manifestType)
		}
		reply.Header().Set("Docker-Content-Digest", digest(body))
		reply.Header().Set("Content-Length", fmt.Sprint(len(body)))
		reply.Write(body)
	})
	check(http.ListenAndServe(address, nil))
}
