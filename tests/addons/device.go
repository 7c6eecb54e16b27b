package main

import (
	"context"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	plugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const deviceSocket = "lab-device.sock"

// device is a device plugin with two devices. A container finds its own in the variable LAB_DEVICE.
type device struct {
	plugin.UnimplementedDevicePluginServer
}

func (*device) GetDevicePluginOptions(context.Context, *plugin.Empty) (*plugin.DevicePluginOptions, error) {
	return &plugin.DevicePluginOptions{}, nil
}

func (*device) ListAndWatch(_ *plugin.Empty, stream plugin.DevicePlugin_ListAndWatchServer) error {
	devices := []*plugin.Device{{ID: "first", Health: plugin.Healthy}, {ID: "second", Health: plugin.Healthy}}
	err := stream.Send(&plugin.ListAndWatchResponse{Devices: devices})
	<-stream.Context().Done()
	return err
}

func (*device) Allocate(_ context.Context, request *plugin.AllocateRequest) (*plugin.AllocateResponse, error) {
	reply := &plugin.AllocateResponse{}
	for _, container := range request.ContainerRequests {
		variables := map[string]string{"LAB_DEVICE": container.DevicesIds[0]}
		reply.ContainerResponses = append(reply.ContainerResponses, &plugin.ContainerAllocateResponse{Envs: variables})
	}
	return reply, nil
}

// runDevice registers again whenever kubelet has removed the socket, as it does at each start.
func runDevice() {
	for {
		server := grpc.NewServer()
		plugin.RegisterDevicePluginServer(server, &device{})
		serve(server, plugin.DevicePluginPath+deviceSocket)
		kubelet := must(grpc.NewClient("unix://"+plugin.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials())))
		request := &plugin.RegisterRequest{Version: plugin.Version, Endpoint: deviceSocket, ResourceName: driverName + "/device"}
		_, err := plugin.NewRegistrationClient(kubelet).Register(context.Background(), request, grpc.WaitForReady(true))
		for err == nil {
			time.Sleep(time.Second)
			_, err = os.Stat(plugin.DevicePluginPath + deviceSocket)
		}
		check(kubelet.Close())
		server.Stop()
	}
}
