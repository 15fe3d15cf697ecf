//! Calls any method by its path, with encoded messages.

use bytes::{Buf, BufMut};
use cavvy::Client;
use cavvy_tests::block_on;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::Channel;
use tonic::{Request, Status};

pub enum Connection {
    Remote(Client),
    Socket(Channel),
}

impl Connection {
    /// Sends the messages, and joins the first `count` of the answer.
    pub fn call(&self, path: &str, sent: Vec<Vec<u8>>, count: usize) -> Result<Vec<u8>, Status> {
        let (request, path) = (Request::new(stream::iter(sent)), path.parse().unwrap());
        block_on(async {
            let response = match self {
                Self::Remote(client) => {
                    let mut grpc = Grpc::new(client.transport());
                    grpc.ready().await.unwrap();
                    grpc.streaming(request, path, Raw).await?
                }
                Self::Socket(channel) => {
                    let mut grpc = Grpc::new(channel.clone());
                    grpc.ready().await.unwrap();
                    grpc.streaming(request, path, Raw).await?
                }
            };
            response.into_inner().take(count).try_concat().await
        })
    }
}

/// Each method of the API, as `Service/Method`.
pub fn methods() -> Vec<String> {
    let files = FileDescriptorSet::decode(cavvy_proto::DESCRIPTORS).unwrap().files;
    let services = files.iter().flat_map(|file| &file.services);
    services
        .flat_map(|it| it.methods.iter().map(|method| format!("{}/{}", it.name, method.name)))
        .collect()
}

// The parts of google/protobuf/descriptor.proto that name methods.
#[derive(Message)]
struct FileDescriptorSet {
    #[prost(message, repeated, tag = "1")]
    files: Vec<File>,
}

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "6")]
    services: Vec<Service>,
}

#[derive(Message)]
struct Service {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    methods: Vec<Method>,
}

#[derive(Message)]
struct Method {
    #[prost(string, tag = "1")]
    name: String,
}

struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}
