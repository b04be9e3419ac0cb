"""The API's requests and responses, shared by the server and the client."""
