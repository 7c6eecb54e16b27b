package main

import (
	"context"
	"log"
	"os"
	"path/filepath"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/dynamic-resource-allocation/resourceslice"
)

// claims is a driver for dynamic resource allocation. Its devices need no preparation.
type claims struct{}

func (claims) PrepareResourceClaims(_ context.Context, all []*resourcev1.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range all {
		var devices []kubeletplugin.Device
		for _, given := range claim.Status.Allocation.Devices.Results {
			devices = append(devices, kubeletplugin.Device{Requests: []string{given.Request}, PoolName: given.Pool, DeviceName: given.Device})
		}
		results[claim.UID] = kubeletplugin.PrepareResult{Devices: devices}
	}
	return results, nil
}

func (claims) UnprepareResourceClaims(_ context.Context, all []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	results := map[types.UID]error{}
	for _, claim := range all {
		results[claim.UID] = nil
	}
	return results, nil
}

func (claims) HandleError(_ context.Context, err error, message string) {
	log.Print(message, ": ", err)
}

func runClaims() {
	node := os.Getenv("NODE_NAME")
	client := must(kubernetes.NewForConfig(must(rest.InClusterConfig())))
	check(os.MkdirAll(filepath.Join(kubeletplugin.KubeletPluginsDir, driverName), 0o700))
	options := []kubeletplugin.Option{kubeletplugin.DriverName(driverName), kubeletplugin.KubeClient(client), kubeletplugin.NodeName(node)}
	helper := must(kubeletplugin.Start(context.Background(), claims{}, options...))
	pool := resourceslice.Pool{Slices: []resourceslice.Slice{{Devices: []resourcev1.Device{{Name: "first"}, {Name: "second"}}}}}
	check(helper.PublishResources(context.Background(), resourceslice.DriverResources{Pools: map[string]resourceslice.Pool{node: pool}}))
	select {}
}
