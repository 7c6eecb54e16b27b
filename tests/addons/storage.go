package main

import (
	"context"
	"os"
	"path/filepath"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

const (
	storageSocket = "/var/lib/kubelet/plugins_registry/lab-storage.sock"
	volumes       = "/var/lib/kubelet/lab-volumes"
)

// storage is a CSI node plugin whose volumes are directories on the node's disk.
type storage struct {
	csi.UnimplementedNodeServer
}

func (*storage) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	node := os.Getenv("NODE_NAME")
	topology := &csi.Topology{Segments: map[string]string{driverName + "/node": node}}
	return &csi.NodeGetInfoResponse{NodeId: node, AccessibleTopology: topology}, nil
}

func (*storage) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (*storage) NodePublishVolume(_ context.Context, request *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	volume := filepath.Join(volumes, request.VolumeId)
	check(os.MkdirAll(volume, 0o777))
	check(os.MkdirAll(request.TargetPath, 0o777))
	return &csi.NodePublishVolumeResponse{}, syscall.Mount(volume, request.TargetPath, "", syscall.MS_BIND, "")
}

func (*storage) NodeUnpublishVolume(_ context.Context, request *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	// It may have been mounted several times, or before the last boot.
	for syscall.Unmount(request.TargetPath, 0) == nil {
	}
	return &csi.NodeUnpublishVolumeResponse{}, os.RemoveAll(request.TargetPath)
}

// registrar tells kubelet of the plugin. Like node-driver-registrar, it exits if kubelet cannot register it.
type registrar struct {
	registration.UnimplementedRegistrationServer
}

func (*registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type:              registration.CSIPlugin,
		Name:              driverName,
		Endpoint:          storageSocket,
		SupportedVersions: []string{"1.0.0"},
	}, nil
}

func (*registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if !status.PluginRegistered {
		panic(status.Error)
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func runStorage() {
	server := grpc.NewServer()
	csi.RegisterNodeServer(server, &storage{})
	registration.RegisterRegistrationServer(server, &registrar{})
	serve(server, storageSocket)
	select {}
}
