module predict

go 1.20
